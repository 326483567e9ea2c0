add_messages(tensorbus_messages proto/tensorbus)

add_library(tensorbus_proto STATIC)
add_sources(tensorbus_proto .)
target_include_directories(tensorbus_proto PUBLIC include)
target_link_libraries(tensorbus_proto PUBLIC tensorbus_base tensorbus_messages)
