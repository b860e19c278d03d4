"""The calls of the Win32 API that windows.py needs and the standard library lacks."""

import ctypes
import sys
from ctypes import wintypes
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID
from typing import Any

assert sys.platform == "win32"

INVALID_HANDLE = HANDLE(-1).value
GENERIC_READ, SHARE_ALL = 0x8000_0000, 7
FILE_TYPE_DISK = 1
FILE_ATTRIBUTE_TEMPORARY = 0x100
FILE_BASIC_INFO, FILE_END_OF_FILE_INFO = 0, 6
FSCTL_SET_SPARSE = 0x900C4
PROCESS_QUERY_LIMITED_INFORMATION = 0x1000


class MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("length", DWORD),
        ("load", DWORD),
        ("physical", ctypes.c_uint64),
        ("free_physical", ctypes.c_uint64),
        ("commit_limit", ctypes.c_uint64),
        ("free_commit", ctypes.c_uint64),
        ("unused", ctypes.c_uint64 * 3),
    )


class MemoryCounters(ctypes.Structure):
    _fields_ = (("unused", ctypes.c_size_t * 9), ("private", ctypes.c_size_t))


class BasicInfo(ctypes.Structure):
    _fields_ = (("times", ctypes.c_int64 * 4), ("attributes", DWORD))


# Not ctypes.windll, whose functions and their argument types all libraries share.
_kernel = ctypes.WinDLL("kernel32", use_last_error=True)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_kernel, name)
    function.restype, function.argtypes = result, arguments
    return function


CreateEventW = _function("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, wintypes.LPCWSTR)
SetEvent = _function("SetEvent", BOOL, HANDLE)
ReOpenFile = _function("ReOpenFile", HANDLE, HANDLE, DWORD, DWORD, DWORD)
GetFileType = _function("GetFileType", DWORD, HANDLE)
GetHandleInformation = _function("GetHandleInformation", BOOL, HANDLE, LPVOID)
GetFinalPathNameByHandleW = _function(
    "GetFinalPathNameByHandleW", DWORD, HANDLE, wintypes.LPWSTR, DWORD, DWORD
)
GetFileInformationByHandleEx = _function(
    "GetFileInformationByHandleEx", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD
)
SetFileInformationByHandle = _function(
    "SetFileInformationByHandle", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD
)
DeviceIoControl = _function(
    "DeviceIoControl", BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID, DWORD, LPVOID, LPVOID
)
GlobalMemoryStatusEx = _function("GlobalMemoryStatusEx", BOOL, LPVOID)
GetProcessMemoryInfo = _function("K32GetProcessMemoryInfo", BOOL, HANDLE, LPVOID, DWORD)
GetProcessHandleCount = _function("GetProcessHandleCount", BOOL, HANDLE, LPVOID)
GetProcessTimes = _function("GetProcessTimes", BOOL, HANDLE, LPVOID, LPVOID, LPVOID, LPVOID)
GetProcessIoCounters = _function("GetProcessIoCounters", BOOL, HANDLE, LPVOID)
GetProcessAffinityMask = _function("GetProcessAffinityMask", BOOL, HANDLE, LPVOID, LPVOID)
SetProcessAffinityMask = _function("SetProcessAffinityMask", BOOL, HANDLE, ctypes.c_size_t)
GetPriorityClass = _function("GetPriorityClass", DWORD, HANDLE)
TerminateProcess = _function("TerminateProcess", BOOL, HANDLE, wintypes.UINT)


def checked(result: Any) -> Any:
    if not result or result == INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
