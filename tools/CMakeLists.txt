add_executable(fargpu_tool keygen.cpp loader_paths.cpp main.cpp private_daemon.cpp run.cpp server_options.cpp
  spread.cpp)
set_target_properties(fargpu_tool PROPERTIES OUTPUT_NAME fargpu)
target_link_libraries(fargpu_tool PRIVATE fargpu_admission fargpu_command_line)

target_sources(fargpu_tool PRIVATE
  check.cpp check/function_list.cpp check/object.cpp check/places.cpp check/survey.cpp library_folders.cpp smi.cpp)
target_link_libraries(fargpu_tool PRIVATE fargpu_elf fargpu_nvml_parts)
add_subdirectory(bench)
target_sources(fargpu_tool PRIVATE errands.cpp lease.cpp status.cpp)
target_link_libraries(fargpu_tool PRIVATE fargpu_client_admission nlohmann_json::nlohmann_json)
add_subdirectory(check)
add_subdirectory(doctor)
add_subdirectory(memtest)
add_subdirectory(gpu-check)
add_subdirectory(output)
add_subdirectory(bandwidth)
add_subdirectory(gemm)
add_subdirectory(plan)
