// What a local file is known by: its path and its stamps together.
//
// Stamps tell of a write only once the file system's clock has moved past them. Until then the file
// is unsettled, and each look at it gives a new version, so nothing that was cached, staged or
// indexed under one is found under the next.
#pragma once

#include <string>

#include "storage/storage.h"

namespace fastloader::read {

// Of the file at `path`, which had this status a moment ago. With `may_wait`, a file that is about
// to settle is waited for, which takes at most one tick of the system's clock.
Version version_of(const std::string& path, const os::FileStatus& status, bool may_wait);

bool is_settled(Version version);

// Whether no change shows between two looks at one file. A read that is under way goes by this.
bool have_same_stamps(Version one, Version other);

}  // namespace fastloader::read
