# The toolchain of a wheel that runs wherever glibc is 2.28 or later. deploy/make-wheel-tools installs it.
cmake_path(SET tools NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../build/manylinux")

set(CMAKE_CXX_COMPILER "${tools}/new/bin/x86_64-conda-linux-gnu-g++")
list(APPEND CMAKE_PREFIX_PATH "${tools}/new")
# Debian's Python keeps one of its headers outside its own folder.
set(CMAKE_CXX_FLAGS_INIT "-idirafter /usr/include")
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-L${tools}/runtime -Wl,--exclude-libs,libstdc++.a,-rpath-link,${tools}/new/lib")
endforeach()
# Its compiled form needs a newer libstdc++.
set(TENSORBUS_SPDLOG spdlog::spdlog_header_only CACHE STRING "")
