#pragma once

typedef struct dispatch_queue_s* dispatch_queue_t;

extern "C" void dispatch_sync(dispatch_queue_t queue, void (^block)(void));
