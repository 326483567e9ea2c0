find_package(Boost 1.74 CONFIG QUIET)
find_package(CLI11 2 QUIET)
find_package(fmt 9 QUIET)
find_package(nlohmann_json 3.11 QUIET)
find_package(Protobuf 3.15 QUIET)
find_package(spdlog 1.10 QUIET)
find_package(Threads REQUIRED)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h)
set(DLPack_FOUND "${DLPACK_INCLUDE_DIR}")

# All at once, since pip shows its user only this message, and installs no system package.
set(missing)
foreach(package Boost CLI11 DLPack fmt nlohmann_json Protobuf spdlog)
  if(NOT ${package}_FOUND)
    list(APPEND missing ${package})
  endif()
endforeach()
if(missing)
  list(JOIN missing ", " missing)
  execute_process(COMMAND "${PROJECT_SOURCE_DIR}/deploy/install-packages" --list build
                  OUTPUT_VARIABLE packages OUTPUT_STRIP_TRAILING_WHITESPACE)
  message(FATAL_ERROR "These libraries are missing or too old: ${missing}. On Debian or Ubuntu, run:\n"
                      "  sudo apt-get install ${packages}")
endif()
