# Errors, text and descriptors: the part that knows nothing of the wire.
add_library(tensorbus_base STATIC errors.cpp text.cpp)
target_include_directories(tensorbus_base PUBLIC include)
# Only for quoted includes, so that a file of ours can never hide a system header.
target_compile_options(tensorbus_base PUBLIC "-iquote${PROJECT_SOURCE_DIR}")
target_link_libraries(tensorbus_base PUBLIC Boost::headers fmt::fmt)

# Generated code must match the protobuf library that it runs with, so none is checked in.
set(generated "${PROJECT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated}")
add_custom_command(
  OUTPUT "${generated}/proto/tensorbus.pb.cc" "${generated}/proto/tensorbus.pb.h"
  COMMAND protobuf::protoc "--proto_path=${PROJECT_SOURCE_DIR}" "--cpp_out=${generated}" proto/tensorbus.proto
  DEPENDS tensorbus.proto
  VERBATIM)
add_library(tensorbus_messages STATIC "${generated}/proto/tensorbus.pb.cc")
set_target_properties(tensorbus_messages PROPERTIES CXX_CLANG_TIDY "")
target_compile_options(tensorbus_messages PRIVATE -w)
target_include_directories(tensorbus_messages SYSTEM PUBLIC "${generated}")
target_link_libraries(tensorbus_messages PUBLIC protobuf::libprotobuf-lite)

add_library(tensorbus_proto STATIC
  bundle.cpp
  dtype.cpp
  frames.cpp
  ids.cpp
  layout.cpp
  segment_file.cpp
  unix_socket.cpp)
target_link_libraries(tensorbus_proto PUBLIC tensorbus_base tensorbus_messages Threads::Threads)
