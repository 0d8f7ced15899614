# Programs of both CUDA versions against one daemon. They are preloaded, so the sanitizers' builds leave them out.
if(FARGPU_SANITIZE)
  return()
endif()

fargpu_test(versions_test SOURCES versions_test.cpp USES fargpu_test_support LABEL versions)
add_dependencies(versions_test fargpu_audit fargpu_emulator fargpu_function_list fargpu_library_stand_ins fargpu_shim
  fargpu_tool fargpu_worker fargpud)

set(folder ${PROJECT_BINARY_DIR}/tests/versions)
function(versioned_program name)
  fargpu_cuda_program(versions_${name} OUTPUT ${folder}/${name} ${ARGN})
  add_dependencies(versions_test versions_${name})
endfunction()

# Their machine code is for nvcc's default GPU, so any other has to link their PTX.
set(separate programs/separate_caller.cu programs/separate_callee.cu)
versioned_program(separate13 SOURCES ${separate} FLAGS -rdc=true)

if(NOT NVCC12)
  return()
endif()
set(NVCC ${NVCC12})
cmake_path(GET NVCC12 PARENT_PATH CUDA_ROOT)
cmake_path(GET CUDA_ROOT PARENT_PATH CUDA_ROOT)
find_file(CUDART12_LIBRARY libcudart.so.12 PATHS ${CUDA_ROOT} PATH_SUFFIXES lib64 lib NO_DEFAULT_PATH REQUIRED NO_CACHE)
cmake_path(GET CUDART12_LIBRARY PARENT_PATH vendor)
target_compile_definitions(versions_test PRIVATE CUDART12_LIBRARY="${CUDART12_LIBRARY}")

set(quiet -Wno-deprecated-gpu-targets -Wno-deprecated-declarations)
set(objects ${folder}/case.o ${folder}/cuda12.o)
versioned_program(separate12 SOURCES ${separate} FLAGS -rdc=true ${quiet})
# nvcc 12 compresses only what is large, unless it is told.
versioned_program(case.o SOURCES ${PROJECT_SOURCE_DIR}/tests/cases/case.cu FLAGS -c -Xfatbin=-compress-all ${quiet})
versioned_program(cuda12.o SOURCES programs/cuda12.cu FLAGS -c ${quiet})
versioned_program(per_thread.o SOURCES programs/cuda12.cu FLAGS -c --default-stream per-thread ${quiet})
versioned_program(static12 SOURCES ${objects} FLAGS -lcuda ${quiet})
versioned_program(per_thread12 SOURCES ${folder}/case.o ${folder}/per_thread.o FLAGS -lcuda ${quiet})
versioned_program(shared12 SOURCES ${objects} FLAGS -lcuda -cudart shared "-Xlinker=\"-rpath=${vendor}\"" ${quiet})
foreach(program IN ITEMS static12 per_thread12 shared12)
  add_dependencies(versions_${program} versions_case.o versions_cuda12.o versions_per_thread.o)
endforeach()
