add_library(tensorbus_rig STATIC life.cpp rig.cpp)
target_link_libraries(tensorbus_rig PUBLIC tensorbus_server)

add_executable(fuzz_seeds seeds.cpp)
target_compile_definitions(fuzz_seeds PRIVATE MODEL_FOLDER="${PROJECT_SOURCE_DIR}/tests/model")
target_link_libraries(fuzz_seeds PRIVATE tensorbus_rig tensorbus_client_parts)

# Without Clang they are only compiled, so that they keep up with the code.
foreach(target frames journal requests safetensors ticket)
  if(TENSORBUS_BUILD_FUZZERS)
    add_executable(fuzz_${target} ${target}.cpp)
    target_link_options(fuzz_${target} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${target} OBJECT ${target}.cpp)
  endif()
  target_link_libraries(fuzz_${target} PRIVATE tensorbus_rig tensorbus_client_parts tensorbus_files tensorbus::client)
endforeach()
