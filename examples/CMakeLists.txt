foreach(example producer consumer demo model_worker)
  add_executable(example_${example} ${example}.cpp)
  set_target_properties(example_${example} PROPERTIES
    OUTPUT_NAME ${example}
    RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
  target_link_libraries(example_${example} PRIVATE tensorbus::client)
endforeach()

target_link_libraries(example_model_worker PRIVATE nlohmann_json::nlohmann_json)
target_compile_definitions(example_demo PRIVATE TENSORBUSD="$<TARGET_FILE:tensorbusd>")
add_dependencies(example_demo tensorbusd)
