"""All that differs between operating systems. Each platform's file offers the names below.

A *descriptor* is what `fileno()` gives. A *handle* is what the system, and so the extension, knows
an open thing by. They are the same number everywhere but on Windows. posix.py has the docstrings.
"""

import sys

if sys.platform == "win32":
    from fastloader.system import windows as _platform
else:
    from fastloader.system import posix as _platform

# Libraries
CUDA_DRIVER = _platform.CUDA_DRIVER
DEFLATE_LIBRARIES = _platform.DEFLATE_LIBRARIES
JPEG_LIBRARIES = _platform.JPEG_LIBRARIES

# Files
handle_of = _platform.handle_of
own_file = _platform.own_file
close_handle = _platform.close_handle
unnamed_file = _platform.unnamed_file
read_apart = _platform.read_apart
path_of = _platform.path_of
whole_path = _platform.whole_path
decode_name = _platform.decode_name
url_path = _platform.url_path
is_mapped_file_gone = _platform.is_mapped_file_gone
open_unless_link = _platform.open_unless_link
resize_file = _platform.resize_file
open_files = _platform.open_files
name_of = _platform.name_of
let_go_of_files = _platform.let_go_of_files

# Limits and use
descriptor_limit = _platform.descriptor_limit
address_limit_bytes = _platform.address_limit_bytes
physical_bytes = _platform.physical_bytes
available_bytes = _platform.available_bytes
private_bytes = _platform.private_bytes
keep_freed_memory = _platform.keep_freed_memory
give_back_freed_memory = _platform.give_back_freed_memory
cpu_s = _platform.cpu_s
READS_PER_COUNT = _platform.READS_PER_COUNT
read_count = _platform.read_count
affinity = _platform.affinity
set_affinity = _platform.set_affinity
fine_thread_clock = _platform.fine_thread_clock
inherited_settings = _platform.inherited_settings

# Processes
TIMER_SIGNALS = _platform.TIMER_SIGNALS
WORKERS_OWN_SIGNALS = _platform.WORKERS_OWN_SIGNALS
SENT_ONCE = _platform.SENT_ONCE
EXIT_WAIT_S = _platform.EXIT_WAIT_S
Link = _platform.Link
WorkersEnd = _platform.WorkersEnd
after_fork = _platform.after_fork
sendable = _platform.sendable
start_helpers = _platform.start_helpers
starting_worker = _platform.starting_worker
describe_end = _platform.describe_end
exit_at_once = _platform.exit_at_once
start_with = _platform.start_with
become = _platform.become
