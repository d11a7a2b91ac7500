"""`wtk detect`: a folder of images to a file of results, and to pictures."""
