add_executable(fargpud
  cache_folder.cpp config.cpp desk.cpp door.cpp main.cpp metrics.cpp node_gpus.cpp sessions.cpp settings.cpp
  settings_file.cpp status.cpp tenant_settings.cpp tenants.cpp)
target_link_libraries(fargpud PRIVATE fargpu_admission fargpu_command_line fargpu_event_log fargpu_handover Boost::headers)
target_include_directories(fargpud SYSTEM PRIVATE ${TOML_INCLUDE_DIR})
# No call passes through the daemon, and Asio, toml++ and JSON compile much faster without optimisation.
target_compile_options(fargpud PRIVATE -O0)
# It forks, so it has one thread. That also spares it Asio's fences, which ThreadSanitizer rejects.
target_compile_definitions(fargpud PRIVATE BOOST_ASIO_DISABLE_THREADS)
