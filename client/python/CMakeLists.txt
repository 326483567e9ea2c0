find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind REQUIRED CONFIG)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  native/buffer.cpp
  native/bus.cpp
  native/channels.cpp
  native/decode.cpp
  native/dlpack.cpp
  native/dtypes.cpp
  native/encode.cpp
  native/errors.cpp
  native/loans.cpp
  native/meta.cpp
  native/module.cpp
  native/readonly_views.cpp
  native/record_reader.cpp
  native/record_writer.cpp
  native/records.cpp
  native/tensors.cpp
  native/torch_metas.cpp
  native/torch_storages.cpp
  native/views.cpp)
set_target_properties(nanobind-static PROPERTIES CXX_CLANG_TIDY "")
target_compile_options(nanobind-static PRIVATE -w)
target_compile_definitions(_native PRIVATE TENSORBUS_VERSION="${PROJECT_VERSION}")
target_compile_options(_native PRIVATE "-iquote${PROJECT_SOURCE_DIR}")
target_include_directories(_native SYSTEM PRIVATE "${DLPACK_INCLUDE_DIR}")
target_link_libraries(_native PRIVATE tensorbus::client)

if(SKBUILD)
  # The package has a whole installation inside it, so the library finds tensorbusd as it always does.
  set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
  install(TARGETS _native DESTINATION .)
  install(TARGETS tensorbusd tensorbus_cli tensorbus_client LIBRARY NAMELINK_SKIP)
else()
  # PYTHONPATH=build/PRESET/python finds the package, whose files are links to the sources.
  set(package "${PROJECT_BINARY_DIR}/python/tensorbus")
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
  file(MAKE_DIRECTORY "${package}")
  file(GLOB entries CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/tensorbus" tensorbus/*)
  list(REMOVE_ITEM entries __pycache__)
  foreach(entry IN LISTS entries)
    file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/tensorbus/${entry}" "${package}/${entry}" SYMBOLIC)
  endforeach()
endif()
