from remote_fixtures import (  # noqa: F401
    elsewhere,
    http,
    impatient,
    options,
    remote,
    s3,
    s3_behind_proxy,
    second_server,
    served_folder,
)
