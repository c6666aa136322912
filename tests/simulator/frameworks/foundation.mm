// NSString, NSProcessInfo and NSError. As in Apple's Foundation, the state lives in private subclasses.
#include "frameworks/gpu.h"
#include "frameworks/objects.h"
#include "runner/fault.h"

@interface SimulatedString : NSString {
 @public
  std::string text;
}
@end

@implementation NSString
@dynamic UTF8String;

+ (instancetype)stringWithUTF8String:(const char*)text {
  if (!text) {
    simulator::fault("nil argument", "stringWithUTF8String: was given a null pointer");
  }
  SimulatedString* string = [[SimulatedString new] autorelease];
  string->text = text;
  return string;
}
@end

@implementation SimulatedString
- (const char*)UTF8String {
  return text.c_str();
}
@end

@implementation NSProcessInfo
+ (NSProcessInfo*)processInfo {
  return [[NSProcessInfo new] autorelease];
}

- (NSString*)operatingSystemVersionString {
  const std::string version = "Version " + simulator::macos_version().text() + " (Build simulated)";
  return [NSString stringWithUTF8String:version.c_str()];
}

- (NSOperatingSystemVersion)operatingSystemVersion {
  const simulator::Version version = simulator::macos_version();
  return {version.major, version.minor, version.patch};
}
@end

@interface SimulatedError : NSError {
 @public
  std::string description;
}
@end

@implementation NSError
@dynamic localizedDescription;
@end

@implementation SimulatedError
- (NSString*)localizedDescription {
  return [NSString stringWithUTF8String:description.c_str()];
}
@end

id simulator::fail_with(NSError** error, const std::string& description) {
  if (error) {
    SimulatedError* made = [[SimulatedError new] autorelease];
    made->description = description;
    *error = made;
  }
  return nil;
}
