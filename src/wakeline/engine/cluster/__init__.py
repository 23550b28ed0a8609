"""A batch run on several machines, which hand rows to each other as files in a shared folder."""
