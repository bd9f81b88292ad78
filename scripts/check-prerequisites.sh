#!/bin/sh
# Names everything that the install would miss, before any download. Usage: check-prerequisites.sh PYTHON
# It is a shell script because Python may be among the missing.

python=$1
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

exit $status
