# A library of the messages in STEM.proto, where the stem starts at the project's root. Generated code must match the
# protobuf library that it runs with, so none is checked in.
function(add_messages target stem)
  set(generated "${PROJECT_BINARY_DIR}/generated")
  file(MAKE_DIRECTORY "${generated}")
  add_custom_command(
    OUTPUT "${generated}/${stem}.pb.cc" "${generated}/${stem}.pb.h"
    COMMAND protobuf::protoc "--proto_path=${PROJECT_SOURCE_DIR}" "--cpp_out=${generated}" "${stem}.proto"
    DEPENDS "${PROJECT_SOURCE_DIR}/${stem}.proto"
    VERBATIM)
  add_library(${target} STATIC "${generated}/${stem}.pb.cc")
  add_custom_target(${target}_code DEPENDS "${generated}/${stem}.pb.h")
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(${target} PRIVATE -w)
  target_include_directories(${target} SYSTEM PUBLIC "${generated}")
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf-lite)
endfunction()
