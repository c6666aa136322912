// Profiles that `python -m torch_fm_attn tune` made. Python reads the files, and hands their tables over as numbers.
#pragma once

#include <c10/core/Device.h>

#include <memory>

#include "host/profile.h"

namespace fm {

// Null unless one was made for this very GPU.
std::shared_ptr<const Profile> saved_profile_for(c10::Device device);

}  // namespace fm
