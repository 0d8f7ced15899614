# Everything here links statically, so that a built tree needs only the C library.
find_package(Threads REQUIRED)
find_package(Boost 1.74 CONFIG REQUIRED)
find_package(CLI11 REQUIRED)
find_package(GTest REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
find_path(TOML_INCLUDE_DIR toml++/toml.h REQUIRED)
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
set(OPENSSL_USE_STATIC_LIBS ON)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto SSL)
find_path(FMT_INCLUDE_DIR fmt/core.h REQUIRED)
find_library(ZSTD_LIBRARY libzstd.a REQUIRED)

# The toolkit gives headers and nvcc. Nothing of the product links against it.
find_program(NVCC nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin REQUIRED)
file(REAL_PATH ${NVCC} CUDA_ROOT)
cmake_path(GET CUDA_ROOT PARENT_PATH CUDA_ROOT)
cmake_path(GET CUDA_ROOT PARENT_PATH CUDA_ROOT)
add_library(cuda_headers INTERFACE)
target_include_directories(cuda_headers SYSTEM INTERFACE ${CUDA_ROOT}/include)

# Not every toolkit has nvml.h. tools/dev/build.txt puts NVIDIA's wheel with it into the Python environment.
find_path(NVML_INCLUDE_DIR nvml.h
  PATHS ${CUDA_ROOT}/include ${Python3_SITELIB}/nvidia/cu13/include NO_DEFAULT_PATH REQUIRED)
add_library(nvml_headers INTERFACE)
target_include_directories(nvml_headers SYSTEM INTERFACE ${NVML_INCLUDE_DIR})
# Each version of a function is served under its own name, deprecated or not.
target_compile_definitions(nvml_headers INTERFACE NVML_NO_UNVERSIONED_FUNC_DEFS)
target_compile_options(nvml_headers INTERFACE -Wno-deprecated-declarations)
