add_library(stand_in_driver SHARED backing.cpp captures.cpp devices.cpp memory.cpp streams.cpp)
target_include_directories(stand_in_driver SYSTEM PUBLIC "${CUDA_HEADERS}")
target_compile_options(stand_in_driver PRIVATE "-iquote${PROJECT_SOURCE_DIR}")
set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_library(stand_in_runtime SHARED runtime.cpp)
target_link_libraries(stand_in_runtime PRIVATE stand_in_driver ${CMAKE_DL_LIBS})

# In a folder of their own, where only a test that asks for them finds them.
set_target_properties(stand_in_driver stand_in_runtime PROPERTIES
  CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/stand_in")
