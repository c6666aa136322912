// The simulator stands in for the macOS 15 SDK, with macOS 14 as the deployment target.
#pragma once

#define __MAC_OS_X_VERSION_MAX_ALLOWED 150000
#define __MAC_OS_X_VERSION_MIN_REQUIRED 140000
