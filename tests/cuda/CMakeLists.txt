# From NVIDIA's wheels in the Python environment, or else from a toolkit.
file(GLOB wheel_headers "${PROJECT_SOURCE_DIR}/build/venv/lib/*/site-packages/nvidia/cu13/include")
find_path(CUDA_HEADERS crt/host_defines.h HINTS ${wheel_headers} PATHS /usr/local/cuda/include)
if(NOT CUDA_HEADERS)
  message(WARNING "The CUDA tests are left out. They need CUDA 13's headers, which `deploy/make-venv cuda` installs.")
  return()
endif()

add_subdirectory(stand_in)

add_executable(cuda_tests
  api_test.cpp
  borrowed_test.cpp
  captures_test.cpp
  devices_test.cpp
  fixture.cpp
  grace_test.cpp
  owned_test.cpp
  pins_test.cpp
  restart_test.cpp
  sharing_test.cpp
  stand_in_test.cpp)
target_include_directories(cuda_tests SYSTEM PRIVATE "${DLPACK_INCLUDE_DIR}")
target_link_libraries(cuda_tests PRIVATE tensorbus_test_main stand_in_driver nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
add_dependencies(cuda_tests tensorbus_cli)
gtest_discover_tests(cuda_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
  PROPERTIES ENVIRONMENT "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:stand_in_driver>")
