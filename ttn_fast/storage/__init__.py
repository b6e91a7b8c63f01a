"""Results on disk: manifests, publishing, writers, and the resumable job."""
