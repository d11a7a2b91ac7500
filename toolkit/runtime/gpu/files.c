// Reads several files for files.py. Python gives up the GIL four times for each.

#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>
#include <unistd.h>

// The files go one after another. One that is no regular file, does not fit or fails gets the size 0.
void read_files(size_t count, const char* const* paths, char* buffer, int64_t room, int64_t* sizes) {
    for (size_t i = 0; i < count; i++) {
        struct stat facts;
        sizes[i] = 0;
        // By its path: opening a pipe and closing it again would end its writer.
        if (stat(paths[i], &facts) || !S_ISREG(facts.st_mode) || facts.st_size > room) continue;
        const int file = open(paths[i], O_RDONLY | O_CLOEXEC);
        if (file < 0) continue;
        if (read(file, buffer, facts.st_size) == facts.st_size) sizes[i] = facts.st_size;
        close(file);
        buffer += sizes[i], room -= sizes[i];
    }
}
