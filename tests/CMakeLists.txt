find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
include(GoogleTest)

# Tests spend their time in the product, and optimizing them would double the time to build.
add_compile_options(-O0)

add_library(tensorbus_test_main STATIC support/fixture.cpp support/test_main.cpp)
target_link_libraries(tensorbus_test_main PUBLIC tensorbus_support tensorbus_proto GTest::gmock rapidcheck)

function(add_test_program name)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
  target_link_libraries(${name} PRIVATE tensorbus_test_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
endfunction()

add_test_program(unit_tests
  unit/arena_test.cpp
  unit/bulk_copy_test.cpp
  unit/system_limits_test.cpp
  unit/tensor_test.cpp
  unit/text_test.cpp
  unit/threads_test.cpp
  unit/value_test.cpp
  unit/views_test.cpp
  unit/wire_test.cpp)
target_link_libraries(unit_tests PRIVATE tensorbus_client_parts tensorbus_server)

add_test_program(model_tests model/calls_test.cpp model/holds_test.cpp model/registry_test.cpp model/succession_test.cpp
  model/work_test.cpp)
target_compile_definitions(model_tests PRIVATE MODEL_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/model")
target_link_libraries(model_tests PRIVATE tensorbus_client_parts tensorbus_rig)

add_test_program(process_tests
  process/access_test.cpp
  process/channels_test.cpp
  process/cli_test.cpp
  process/crash_points_test.cpp
  process/damaged_boards_test.cpp
  process/daemon_child_test.cpp
  process/default_broker_test.cpp
  process/device_protocol_test.cpp
  process/eviction_test.cpp
  process/examples_test.cpp
  process/fairness_test.cpp
  process/fidelity_test.cpp
  process/fork_test.cpp
  process/isolation_test.cpp
  process/lanes_test.cpp
  process/leases_test.cpp
  process/lifetime_test.cpp
  process/materialize_test.cpp
  process/memory_test.cpp
  process/meta_test.cpp
  process/names_test.cpp
  process/protocol_test.cpp
  process/quota_test.cpp
  process/readonly_test.cpp
  process/restart_test.cpp
  process/scale_test.cpp
  process/services_test.cpp
  process/threads_test.cpp
  process/tickets_test.cpp
  process/topics_test.cpp
  process/upgrade_test.cpp)
target_compile_definitions(process_tests PRIVATE EXAMPLES_FOLDER="$<TARGET_FILE_DIR:example_demo>")
target_link_libraries(process_tests PRIVATE nlohmann_json::nlohmann_json)
add_dependencies(process_tests tensorbus_cli example_consumer example_demo example_model_worker example_producer)

# docs/internals/development.md has these ways.
foreach(way never always recalled)
  gtest_discover_tests(process_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    TEST_PREFIX Lanes.${way}.
    TEST_FILTER "Channels.*:CrashPoints.*:DaemonChild.*:Fork.*:Leases.*:Lifetime.*:Owned.*:Restart.*:Services.*:Threads.*:Upgrade.*-Upgrade.WhatWasIssued*"
    PROPERTIES ENVIRONMENT TENSORBUS_TEST_LANES=${way})
  add_test(NAME Lanes.${way}.Soak.AShortRun COMMAND soak 100 4 1)
  set_tests_properties(Lanes.${way}.Soak.AShortRun PROPERTIES ENVIRONMENT TENSORBUS_TEST_LANES=${way})
endforeach()

add_executable(replay_views python/replay_views.cpp)
target_link_libraries(replay_views PRIVATE tensorbus::client nlohmann_json::nlohmann_json)

add_executable(use_every_route python/use_every_route.cpp)
target_link_libraries(use_every_route PRIVATE tensorbus::client)

add_subdirectory(compose)
add_subdirectory(cuda)
add_subdirectory(soak)

add_test(NAME Spin.SlotsLoseAndRepeatNothing
  COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/spin/run" "${CMAKE_CURRENT_SOURCE_DIR}/spin/board.pml" 5)
add_test(NAME Spin.NoWakeUpIsLost
  COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/spin/run" "${CMAKE_CURRENT_SOURCE_DIR}/spin/bell.pml" 3)

add_test(NAME Install.AProjectOutsideTheCheckoutBuildsAndRuns
  COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/install/run" "${CMAKE_COMMAND}" "${PROJECT_BINARY_DIR}"
          "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}" "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}")
