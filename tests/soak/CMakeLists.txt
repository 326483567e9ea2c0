add_executable(soak client.cpp main.cpp)
target_link_libraries(soak PRIVATE tensorbus_support)

add_test(NAME Soak.AShortRun COMMAND soak 100 4 1)
