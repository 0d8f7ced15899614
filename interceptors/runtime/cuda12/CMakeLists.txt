# CUDA 12: its runtime's symbols inside the shim, and the libraries in lib/cuda12, whose functions jump to the shim's.
set(adapters properties.cpp signatures.cpp structures.cpp)
set(folder ${PROJECT_BINARY_DIR}/generated/cuda12)

# CUDA 13 gave these new sonames. It changed no function's arguments, no structure and no constant's value in them.
set(old_libraries libcublas.so.12 libcublasLt.so.12 libcufft.so.11 libcusolver.so.11)
set(new_libraries libcublas.so.13 libcublasLt.so.13 libcufft.so.12 libcusolver.so.12)
set(sonames libcudart.so.12)
set(arguments)
set(inputs ${CUDART_LIBRARY})
foreach(old new IN ZIP_LISTS old_libraries new_libraries)
  get_property(real GLOBAL PROPERTY FARGPU_REAL_${new})
  if(real)
    list(APPEND sonames ${old})
    list(APPEND arguments --library ${old} ${new} ${real})
    list(APPEND inputs ${real})
  endif()
endforeach()

list(TRANSFORM sonames REPLACE ".+" "${folder}/\\0.c" OUTPUT_VARIABLE outputs)
add_custom_command(
  OUTPUT ${folder}/shim.c ${outputs}
  COMMAND Python3::Interpreter -B ${generator}/cuda12_exports.py --nm ${CMAKE_NM} --runtime ${CUDART_LIBRARY}
    ${arguments} --output ${folder} ${adapters}
  DEPENDS ${generator}/cuda12_exports.py ${inputs} ${adapters}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  COMMENT "Generating CUDA 12's symbols"
  VERBATIM)
add_custom_target(fargpu_cuda12_symbols DEPENDS ${folder}/shim.c ${outputs})

file(CONFIGURE OUTPUT ${folder}/shim.map CONTENT "libcudart.so.12 { };\n")
add_library(fargpu_cuda12 OBJECT ${adapters} ${folder}/shim.c)
add_dependencies(fargpu_cuda12 fargpu_cuda12_symbols)
target_link_libraries(fargpu_cuda12 PUBLIC fargpu_common cuda_headers)
target_compile_options(fargpu_cuda12 PRIVATE -Wno-deprecated-declarations -fno-sanitize=enum)
target_link_options(fargpu_cuda12 INTERFACE LINKER:--version-script=${folder}/shim.map)

# They are not filters, because dlsym would then find the shim's default version of a name, which is CUDA 13's.
add_custom_target(fargpu_cuda12_libraries)
foreach(soname IN LISTS sonames)
  string(REGEX MATCH "^lib(.*)(\\.so.*)" soname ${soname})
  set(target fargpu_cuda12_${CMAKE_MATCH_1})
  add_library(${target} SHARED ${folder}/${soname}.c)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${CMAKE_MATCH_1} SUFFIX ${CMAKE_MATCH_2}
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/cuda12 BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN/..)
  file(CONFIGURE OUTPUT ${folder}/${soname}.map CONTENT "${soname} { *; };\n")
  target_link_libraries(${target} PRIVATE fargpu_shim_library)
  target_compile_options(${target} PRIVATE -g0 -fno-sanitize=all)
  target_link_options(${target} PRIVATE
    -nostdlib -fno-sanitize=all LINKER:--version-script=${folder}/${soname}.map LINKER:-z,nodelete,-z,defs)
  add_dependencies(${target} fargpu_cuda12_symbols)
  add_dependencies(fargpu_cuda12_libraries ${target})
endforeach()
