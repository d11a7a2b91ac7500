"""`Detector.watch`: many live sources and files on one detector.

a reader for each source ──packets──▶ Decoders ──shots──▶ Board ──jobs──▶ the scheduler
                                                            │ ◀──results──────┘
                                                            └──▶ the caller's loop
"""
