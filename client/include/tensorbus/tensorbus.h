#pragma once

/// The whole interface. Start at connect() in bus.h.

#include <tensorbus/bus.h>
#include <tensorbus/channel.h>
#include <tensorbus/dtype.h>
#include <tensorbus/error.h>
#include <tensorbus/files.h>
#include <tensorbus/gpu_work.h>
#include <tensorbus/listings.h>
#include <tensorbus/meta.h>
#include <tensorbus/options.h>
#include <tensorbus/private_pages.h>
#include <tensorbus/service.h>
#include <tensorbus/storage.h>
#include <tensorbus/tensor.h>
#include <tensorbus/value.h>
#include <tensorbus/waits.h>
