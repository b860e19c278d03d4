from remote_fixtures import http, remote, s3, s3_behind_proxy, served_folder  # noqa: F401
