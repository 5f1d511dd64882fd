# shellcheck shell=bash
# Sourced by the scripts beside it. It sets up the environment in .env and builds into build.
#   KOILA_ENV   an existing environment, which is used as it is
#   KOILA_JOBS  how many compilers or tests run at once

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# What the checks remember between runs, for every clone. ccache's files are beside it.
cache=${XDG_CACHE_HOME:-~/.cache}/koila/checks
# The sources that only the CUDA build compiles.
# shellcheck disable=SC2034
needs_cuda='^(runtime/memory/cuda|runtime/kernels/cuda/cudart|tests/gpu)/.*\.cpp$|/nccl\.cpp$'

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# Into .cache, with no change to the user's shell or settings.
install_micromamba() {
  local address=https://micro.mamba.pm/install.sh installer
  echo "Found no micromamba, mamba or conda. Installing micromamba into .cache/bin."
  installer=$(curl -fsSL "$address" || wget -qO- "$address") ||
    die "cannot download $address with curl or wget. Install micromamba, mamba or conda."
  BIN_FOLDER=$PWD/.cache/bin INIT_YES=no INIT_WHICH_SHELL=bash CONDA_FORGE_YES=no \
    bash -c "$installer" </dev/null
}

# Prints the first package manager that there is. An initialised shell has functions of these names,
# which a script does not see, and the programs' paths in MAMBA_EXE and CONDA_EXE.
package_manager() {
  local name
  for name in micromamba "${MAMBA_EXE:-}" mamba conda "${CONDA_EXE:-}" "$PWD/.cache/bin/micromamba"; do
    type -P "$name" && return
  done
}

# Installs the packages of FILE into .env, unless this very file has been installed before.
install_packages() {
  local file=$1 manager action=(create --yes)
  cmp -s "$file" ".env/$file" && return
  package_manager >/dev/null || install_micromamba
  manager=$(package_manager)
  if [[ -d .env/conda-meta ]]; then action=(update); fi
  # conda's "env update" asks no questions and has no --yes.
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
    "$manager" env "${action[@]}" --prefix "$PWD/.env" --file "$file"
  cp "$file" ".env/$file"
}

# use_environment FILE...
use_environment() {
  local file
  if [[ -n ${KOILA_ENV:-} ]]; then
    [[ -x $KOILA_ENV/bin/g++ ]] || die "KOILA_ENV is $KOILA_ENV, which has no bin/g++"
  else
    [[ $(uname -sm) == "Linux x86_64" ]] ||
      die "environment.yml is for Linux on x86-64. Elsewhere, use CMake with your own LibTorch."
    for file; do install_packages "$file"; done
  fi
  CONDA_PREFIX=$(realpath "${KOILA_ENV:-.env}")
  export CONDA_PREFIX PATH=$CONDA_PREFIX/bin:$PATH CXX=$CONDA_PREFIX/bin/g++
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache
  # So that every clone and build folder shares objects, though each installs its own compiler.
  export CCACHE_BASEDIR=${CCACHE_BASEDIR:-$PWD}
  export CCACHE_COMPILERCHECK=${CCACHE_COMPILERCHECK:-%compiler% --version}
}

# One job for each core, as far as the memory goes: a file that includes LibTorch takes up to 2 GiB.
job_count() {
  local bytes file limit jobs
  bytes=$(($(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo) * 1024))
  for file in /sys/fs/cgroup/{memory.max,memory/memory.limit_in_bytes}; do
    limit=$(cat "$file" 2>/dev/null || true)
    if [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then bytes=$limit; fi
  done
  jobs=$((bytes / 2 ** 31))
  jobs=$((jobs > $(nproc) ? $(nproc) : jobs))
  echo "${KOILA_JOBS:-$((jobs > 0 ? jobs : 1))}"
}

configure() {
  [[ -f build/build.ninja ]] || cmake --preset default
  # Python comes with environment-dev.yml, which may be after the first build. No other target's
  # flags change, so nothing is compiled again.
  if [[ -x $CONDA_PREFIX/bin/python && ! -d build/python/koila ]]; then
    cmake -S . -B build -DPython_EXECUTABLE="$CONDA_PREFIX/bin/python"
  fi
}

# build TARGET... Scripts that run side by side take turns.
build() {
  configure
  flock build cmake --build build --parallel "$(job_count)" --target "$@"
}

# tidy BUILD_FOLDER FILE... A header is checked through the files that include it.
tidy() {
  python scripts/tidy.py --passed "$cache/tidy" --jobs "$(job_count)" "$@"
}
