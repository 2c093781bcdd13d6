"""Resumable prediction over whole datasets."""
