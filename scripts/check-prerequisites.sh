#!/bin/sh
# Names everything that the install would miss, before any download. Usage: check-prerequisites.sh PYTHON [TORCH_INDEX]
# It is a shell script because Python may be among the missing.

python=$1
index=${2:-}
status=0

missing() {
    echo "Missing: $1" >&2
    status=1
}

holds() {
    "$python" -c "$1" >/dev/null 2>&1
}

if ! holds 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    found=$("$python" --version 2>/dev/null) || found="not found"
    missing "Python 3.11 or newer ($python is $found). Install it, then name it: make run PYTHON=python3.12"
else
    package=$("$python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
    holds 'import ensurepip, venv' ||
        missing "Python's venv module. On Debian and Ubuntu: sudo apt install $package-venv"
    holds 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' ||
        missing "Python's headers (Python.h). On Debian and Ubuntu: sudo apt install $package-dev"
fi

# CXX is left unquoted because it may hold arguments, as in "ccache g++".
echo '#include <vector>' | ${CXX:-c++} -x c++ -fsyntax-only - >/dev/null 2>&1 ||
    missing "a C++ compiler (${CXX:-c++} did not work). On Debian and Ubuntu: sudo apt install g++"

# The driver and the newest NVIDIA card must suit torch's build, as in src/stoker/hardware/driver.py.
# nvidia-smi prints a line such as "8.6, 550.120" for each card, which becomes "86 550".
card=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null |
    sed -n 's/^\([0-9][0-9]*\)\.\([0-9]\), *\([0-9][0-9]*\).*/\1\2 \3/p' | sort -n | tail -n 1)
capability=${card% *} driver=${card#* }
builds="make install TORCH_INDEX=https://download.pytorch.org/whl"
case ${card:+nvidia:${index%/}} in
nvidia: | nvidia:*/cu13?)
    if [ "$capability" -lt 75 ]; then
        missing "an RTX 20 or a later card, which the GPU kernels need. For the CPU alone: $builds/cpu"
    elif [ "$driver" -lt 580 ] && [ "$driver" -ge 525 ] && [ "$capability" -lt 100 ]; then
        missing "NVIDIA's driver 580 or later (this is $driver). Update it, or keep it with: $builds/cu126"
    elif [ "$driver" -lt 580 ]; then
        missing "NVIDIA's driver 580 or later (this is $driver). Update it. For the CPU alone: $builds/cpu"
    fi
    ;;
nvidia:*/cu12?)
    if [ "$capability" -ge 100 ] && { [ "$driver" -lt 580 ] || [ "${index#*/cu126}" != "$index" ]; }; then
        missing "CUDA 13, which this card needs. With NVIDIA's driver 580 or later (this is $driver): $builds/cu130"
    elif [ "$driver" -lt 525 ]; then
        missing "NVIDIA's driver 525 or later (this is $driver). Update it. For the CPU alone: $builds/cpu"
    fi
    ;;
esac

exit $status
