# Errors, text, descriptors and sockets: the part that knows nothing of the wire.
add_library(tensorbus_base STATIC errors.cpp system_limits.cpp passing.cpp text.cpp unix_socket.cpp)
target_include_directories(tensorbus_base PUBLIC include)
# Only for quoted includes, so that a file of ours can never hide a system header.
target_compile_options(tensorbus_base PUBLIC "-iquote${PROJECT_SOURCE_DIR}")
target_link_libraries(tensorbus_base PUBLIC Boost::headers fmt::fmt)

add_messages(tensorbus_messages proto/tensorbus)

add_library(tensorbus_proto STATIC
  bundle.cpp
  dtype.cpp
  frames.cpp
  ids.cpp
  layout.cpp
  segment_file.cpp)
target_link_libraries(tensorbus_proto PUBLIC tensorbus_base tensorbus_messages Threads::Threads)
