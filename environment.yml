# Everything that builds, runs and lints the C programs. `./run` installs it without root.
name: fitd
channels:
  - conda-forge
dependencies:
  # Toolchain
  - gcc=14
  - gxx=14
  - cmake
  - ninja
  - pkg-config
  - python=3.12
  # Libraries. gRPC's C core changes its API between minor versions.
  - libgrpc=1.80
  - protobuf-c=1.5
  - jansson=2.15
  - onednn=3.13.*=omp*
  - libsqlite
  - libzip
  - hdf5=*=nompi*
  - openssl
  - zlib
  - libjpeg-turbo
  - libpng
  - libwebp-base
  - libutf8proc
  - libmicrohttpd
  - openmpi=5
  # Packaging
  - patchelf
  # Checks
  - cmocka
  - clang-tools=20
  - clang-format=20
  - clang-20 # has the built-in headers that clang-tidy needs
  - compiler-rt=20 # has libFuzzer
  - buf
  - grpcurl
  - shellcheck
