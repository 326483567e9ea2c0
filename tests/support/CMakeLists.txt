# Processes, brokers and measurements, for the tests and the benchmarks.
add_library(tensorbus_support STATIC broker.cpp child.cpp proc.cpp process.cpp raw_client.cpp saboteur.cpp)
target_link_libraries(tensorbus_support PUBLIC tensorbus::client tensorbus_proto)
add_dependencies(tensorbus_support tensorbusd)
