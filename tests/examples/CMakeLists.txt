if(NOT TARGET nas_ft_program OR NOT TARGET nas_mpi)
  return()
endif()
fargpu_test(examples_test SOURCES nas_test.cpp split_test.cpp USES fargpu_test_support LABEL programs)
add_dependencies(examples_test
  examples fargpu_audit fargpu_emulator fargpu_library_stand_ins fargpu_shim fargpu_tool fargpu_worker fargpud)
