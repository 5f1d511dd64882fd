# All that building and running Koila needs. environment-dev.yml adds to it.
name: koila
channels:
  - conda-forge
dependencies:
  - ccache=4.14
  - cli11=2.7.2
  - cmake=4.4.4
  - cxx-compiler=2.0.0
  - doctest=2.5.2
  - gxx=15.3.0
  - libonnx=1.22.0
  - libprotobuf=7.35.1
  - libtorch=2.13.0=cpu_mkl*
  - mkl=2026.1.0
  - ninja=1.13.2
  - nlohmann_json=3.12.0
  - onednn=3.13.4=omp*
  - sysroot_linux-64=2.28  # the glibc of torch's own wheels
  - xxhash=0.8.3
