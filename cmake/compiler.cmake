if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wnon-virtual-dtor)

# Most of a file's time goes to the headers of protobuf, Asio and GoogleTest, so a target is compiled as one file.
option(CMAKE_UNITY_BUILD "Compile each target as one file" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC takes an included source file for a header.
  add_compile_options(-Wno-subobject-linkage)
endif()
if(CMAKE_EXPORT_COMPILE_COMMANDS)
  # clang-tidy looks for its settings above the file that it is given, which is in the build tree.
  foreach(settings .clang-tidy tests/.clang-tidy tests/cuda/stand_in/.clang-tidy)
    configure_file(${settings} ${settings} COPYONLY)
  endforeach()
endif()

# The build tree is laid out like an installation, so the library finds tensorbusd the same way in both.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_BINDIR BASE_DIRECTORY "${CMAKE_INSTALL_FULL_LIBDIR}"
           OUTPUT_VARIABLE tensorbus_lib_to_bin)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY "${CMAKE_INSTALL_FULL_BINDIR}"
           OUTPUT_VARIABLE tensorbus_bin_to_lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/${tensorbus_bin_to_lib}")
cmake_path(NORMAL_PATH CMAKE_LIBRARY_OUTPUT_DIRECTORY)
# With a RUNPATH, the loader would ignore the RPATH of conda's Python, and load the system's libstdc++ before the newer one
# that torch needs there.
if(TENSORBUS_BUILD_PYTHON)
  add_link_options(LINKER:--disable-new-dtags)
endif()
set(CMAKE_INSTALL_RPATH "$ORIGIN/${tensorbus_bin_to_lib}")
