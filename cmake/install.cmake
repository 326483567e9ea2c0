include(CMakePackageConfigHelpers)

set(package_directory "${CMAKE_INSTALL_LIBDIR}/cmake/tensorbus")

install(TARGETS tensorbusd tensorbus_cli)
install(TARGETS tensorbus_client EXPORT tensorbus INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY base/include/ client/include/ proto/include/ TYPE INCLUDE)

# The library is shared and its headers need only the standard library, so the exported target is all the
# configuration that there is.
install(EXPORT tensorbus NAMESPACE tensorbus:: FILE tensorbusConfig.cmake DESTINATION "${package_directory}")
write_basic_package_version_file(tensorbusConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/tensorbusConfigVersion.cmake" DESTINATION "${package_directory}")

# It finds the prefix from its own place, so an installation can be moved.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY "${CMAKE_INSTALL_FULL_LIBDIR}"
           OUTPUT_VARIABLE tensorbus_lib_to_include)
configure_file(cmake/tensorbus.pc.in tensorbus.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/tensorbus.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

install(DIRECTORY deploy/systemd deploy/sysusers.d DESTINATION lib)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The tensorbus developers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Share tensors between processes without copying them")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "The broker with its systemd units, the tensorbus command, and the C++ client.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA "${PROJECT_SOURCE_DIR}/deploy/debian/postinst;${PROJECT_SOURCE_DIR}/deploy/debian/prerm")
set(CPACK_STRIP_FILES ON)
include(CPack)
