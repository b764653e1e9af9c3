# The set-up that scripts/run and scripts/test share. Source it, then call `set_up [EXTRA...]`.
# Each step is skipped when it has nothing to do, and all output goes to standard error.

ROOT=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
VENV=$ROOT/.venv
CONDA=$VENV/conda
BUILT_FROM=(
    "$ROOT"/pyproject.toml
    "$ROOT"/backends/{,*/}CMakeLists.txt
    "$ROOT"/backends/cpu/native
    "$ROOT"/backends/cuda/ferrule_cuda/{kernels,{build,features,source,variants}.py}
    "$ROOT"/backends/vulkan/ferrule_vulkan/{shaders,glsl.py,build.py}
    "$ROOT"/core/ferrule/kernelkit/{kernels,kernel.py,layouts.py,variants.py}
)

fail() {
    echo "error: $*" >&2
    exit 1
}

install_packages() {
    (($#)) || return 0
    command -v apt-get >/dev/null || fail "Install these, or their equivalents, and try again: $*"
    local as_root=()
    if ((EUID != 0)); then
        command -v sudo >/dev/null || fail "As root, run: apt-get install $*"
        as_root=(sudo)
    fi
    echo "Installing system packages: $*"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq \
        --no-install-recommends ca-certificates "$@"
}

find_python() {
    local name
    for name in python3 python3.{14..11}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    fail "Ferrule needs Python 3.11 or newer, and this is $(python3 -V). Put a newer one on PATH."
}

# CMake and Ninja are not among these: the build fetches its own if the system has none.
prepare_environment() {
    local python version headers missing=()
    command -v python3 >/dev/null || install_packages python3
    python=$(find_python)
    version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
    headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    command -v c++ >/dev/null || missing+=(g++)
    "$python" -c 'import ensurepip' 2>/dev/null || missing+=("python$version-venv")
    [[ -f $headers/Python.h ]] || missing+=("python$version-dev")
    install_packages "${missing[@]}"
    # A venv holds absolute paths, so its pip stops working if the checkout is moved.
    "$VENV/bin/pip" --version &>/dev/null || "$python" -m venv --clear "$VENV"
}

# Vulkan on the CPU, twice: Debian's driver, compiler and validation layer stand for an old system,
# and conda-forge's have cooperative matrices. OpenCL has PoCL and Oclgrind; Intel's runtime comes
# with the sycl extra.
install_software_devices() {
    local missing=()
    prepare_environment
    PATH=$PATH:/sbin ldconfig -p | grep libvulkan.so.1 >/dev/null || missing+=(libvulkan1)
    compgen -G '/usr/share/vulkan/icd.d/lvp_icd*' >/dev/null || missing+=(mesa-vulkan-drivers)
    [[ -x /usr/bin/glslc ]] || missing+=(glslc)
    [[ -f /usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json ]] ||
        missing+=(vulkan-validationlayers)
    [[ -f /etc/OpenCL/vendors/pocl.icd ]] || missing+=(pocl-opencl-icd)
    command -v oclgrind >/dev/null || missing+=(oclgrind)
    PATH=$PATH:/sbin command -v ip >/dev/null || missing+=(iproute2) # For MPI across two "hosts".
    install_packages "${missing[@]}"
    if command -v micromamba >/dev/null; then
        echo "Installing the software devices from conda-forge."
        rm -rf "$CONDA"
        micromamba create --yes --quiet --prefix "$CONDA" --override-channels -c conda-forge \
            'shaderc>=2025' 'mesa-lavapipe>=26.2' vulkan-validation-layers
    fi
    rm -f "$VENV/build.stamp" # There may be a newer glslc.
}

# The tests of the chat page drive a real browser.
install_browser() {
    command -v chromium >/dev/null || install_packages chromium
}

# The slow tests run the Arm kernels under emulation.
install_arm_tools() {
    local missing=()
    command -v aarch64-linux-gnu-g++ >/dev/null || missing+=(g++-aarch64-linux-gnu)
    command -v qemu-aarch64 >/dev/null || missing+=(qemu-user)
    install_packages "${missing[@]}"
}

build() {
    local flags=()
    prepare_environment
    [[ -x $CONDA/bin/glslc ]] && flags=("--config-settings=cmake.define.GLSLC=$CONDA/bin/glslc")
    echo "Building Ferrule in $VENV. This takes a few minutes the first time."
    "$VENV/bin/pip" install --quiet "${flags[@]}" --editable "$ROOT"
}

# Asking pip for ".[extra]" would compile the native code again.
install_extra() {
    echo "Installing the $1 dependencies."
    "$VENV/bin/python" -c '
import sys, tomllib
project = tomllib.load(sys.stdin.buffer)["project"]
print(*project["optional-dependencies"][sys.argv[1]], sep="\n")
' "$1" <"$ROOT/pyproject.toml" >"$VENV/$1.requirements"
    "$VENV/bin/pip" install --quiet --requirement "$VENV/$1.requirements"
}

# `when_changed NAME FILES... -- COMMAND...` runs the command unless it has already succeeded with
# these files, at these paths.
when_changed() {
    local stamp=$VENV/$1.stamp files=() digest
    while shift && [[ $1 != -- ]]; do files+=("$1"); done
    shift
    digest=$(find "${files[@]}" -type f -exec sha256sum {} + | LC_ALL=C sort | sha256sum)
    [[ -x $VENV/bin/python && -f $stamp && $(<"$stamp") == "$digest" ]] && return
    rm -f "$stamp"
    "$@"
    echo "$digest" >"$stamp"
}

# Standard input is left for the command that follows, and a second caller waits for the first.
set_up() {
    local extra
    {
        flock 9
        if [[ " $* " == *" dev "* ]]; then
            when_changed devices "$ROOT/scripts/setup.sh" $(command -v micromamba) -- \
                install_software_devices
            install_browser
        fi
        when_changed build "${BUILT_FROM[@]}" $(command -v glslc) -- build
        for extra; do
            when_changed "$extra" "$ROOT/pyproject.toml" -- install_extra "$extra"
        done
    } </dev/null >&2 9<"$ROOT/scripts/setup.sh"
}
