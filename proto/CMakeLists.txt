# Generated code must match the protobuf library that it runs with, so none is checked in.
set(generated "${PROJECT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated}")
add_custom_command(
  OUTPUT "${generated}/proto/tensorbus.pb.cc" "${generated}/proto/tensorbus.pb.h"
  COMMAND protobuf::protoc "--proto_path=${PROJECT_SOURCE_DIR}" "--cpp_out=${generated}" proto/tensorbus.proto
  DEPENDS tensorbus.proto
  VERBATIM)
add_custom_target(tensorbus_generated DEPENDS "${generated}/proto/tensorbus.pb.h")
set_source_files_properties("${generated}/proto/tensorbus.pb.cc" PROPERTIES COMPILE_OPTIONS -w)

# Errors, text and descriptors: the part that knows nothing of the wire.
add_library(tensorbus_base STATIC errors.cpp text.cpp)
target_include_directories(tensorbus_base PUBLIC include)
# Only for quoted includes, so that a file of ours can never hide a system header.
target_compile_options(tensorbus_base PUBLIC "-iquote${PROJECT_SOURCE_DIR}")
target_link_libraries(tensorbus_base PUBLIC Boost::headers fmt::fmt)

add_library(tensorbus_proto STATIC
  "${generated}/proto/tensorbus.pb.cc"
  bundle.cpp
  dtype.cpp
  frames.cpp
  ids.cpp
  layout.cpp
  segment_file.cpp
  unix_socket.cpp)
add_dependencies(tensorbus_proto tensorbus_generated)
target_include_directories(tensorbus_proto SYSTEM PUBLIC "${generated}")
target_link_libraries(tensorbus_proto PUBLIC tensorbus_base protobuf::libprotobuf-lite Threads::Threads)
