"""Measures what an expert costs on this machine, keeps the result, and corrects it during decode."""
