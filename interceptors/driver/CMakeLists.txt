set_source_files_properties(${DRIVER_GENERATED}/driver_exports.cpp PROPERTIES GENERATED ON)
add_library(fargpu_driver OBJECT
  capture.cpp contexts.cpp copies.cpp devices.cpp entry.cpp events.cpp functions.cpp host_memory.cpp launches.cpp
  memory.cpp memsets.cpp modules.cpp pointers.cpp probe.cpp report.cpp streams.cpp virtual_memory.cpp
  ${DRIVER_GENERATED}/driver_exports.cpp)
target_link_libraries(fargpu_driver PUBLIC fargpu_client)
target_sources(fargpu_driver PRIVATE executable_graphs.cpp graph_extras.cpp graph_nodes.cpp launch_queries.cpp
  multi_device_launch.cpp node_parameters.cpp stream_values.cpp)
target_sources(fargpu_driver PRIVATE linker.cpp)
target_sources(fargpu_driver PRIVATE arrays.cpp green_contexts.cpp notifications.cpp prepared_launches.cpp)
target_sources(fargpu_driver PRIVATE host_pools.cpp managed_memory.cpp)
target_sources(fargpu_driver PRIVATE sharing.cpp)
