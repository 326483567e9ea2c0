add_executable(compose_producer producer.cpp)
target_link_libraries(compose_producer PRIVATE tensorbus::client)
