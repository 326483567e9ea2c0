include(CMakePackageConfigHelpers)

set(package_directory "${CMAKE_INSTALL_LIBDIR}/cmake/tensorbus")

install(TARGETS tensorbusd tensorbus_cli)
install(TARGETS tensorbus_client EXPORT tensorbus INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY client/include/ proto/include/ TYPE INCLUDE)

# The library is shared and its headers need only the standard library, so the exported target is all the
# configuration that there is.
install(EXPORT tensorbus NAMESPACE tensorbus:: FILE tensorbusConfig.cmake DESTINATION "${package_directory}")
write_basic_package_version_file(tensorbusConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/tensorbusConfigVersion.cmake" DESTINATION "${package_directory}")
