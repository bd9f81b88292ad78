"""The ops of hyper-connections, which replace the residual stream by several residual streams side by side."""
