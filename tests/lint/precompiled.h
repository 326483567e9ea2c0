// Parsed once for all the files that `tidy` checks alone. No library that our code names may be added here,
// since that would hide a missing include of it.
#include <bits/stdc++.h>

#include <google/protobuf/extension_set.h>
#include <google/protobuf/generated_message_util.h>
#include <google/protobuf/message_lite.h>
#include <google/protobuf/repeated_field.h>
