#pragma once

/// Marks what the shared library offers. Everything else in it is hidden.
#define TENSORBUS_API __attribute__((visibility("default")))
