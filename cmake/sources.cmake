# add_sources(TARGET FOLDER... [EXCEPT FILE...]) gives a target the .cpp files that lie directly in those folders.
function(add_sources target)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "" EXCEPT)
  list(TRANSFORM given_UNPARSED_ARGUMENTS APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" ${patterns})
  list(REMOVE_ITEM sources ${given_EXCEPT})
  target_sources(${target} PRIVATE ${sources})
endfunction()
