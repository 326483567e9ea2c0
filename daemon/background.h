#pragma once

#include "base/fd.h"

namespace tensorbus::daemon {

// Detaches from whoever started this process: from its session, its descriptors and its list of children.
// Returns in a new process. The old one exits with 0 when the result is passed to report_ready(), or else
// with the new one's status.
base::Fd move_to_background();

void report_ready(base::Fd launcher);

}  // namespace tensorbus::daemon
