package launch

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/host/settings"
)

// UserSecret returns the secret of this user's jobs, which it makes on first use,
// and says where it is kept.
func UserSecret() (secret, source string, err error) {
	secret, source, err = secretIn(homeFolder)
	if errors.Is(err, errCannotKeep) {
		// This serves a job on one host. One on several fails, and is told why.
		atHome := err
		secret, source, err = secretIn(tempFolder)
		source += fmt.Sprintf(" (%v)", atHome)
		if err != nil {
			err = fmt.Errorf("%w; %w", atHome, err)
		}
	}
	if err != nil {
		return "", "", fmt.Errorf("the job has no secret: %w; or give every rank the same WEFT_TOKEN", err)
	}
	return secret, source, nil
}

var errCannotKeep = errors.New("cannot keep a secret")

func secretIn(folder func() (string, error)) (secret, path string, err error) {
	dir, err := folder()
	if err != nil {
		return "", "", fmt.Errorf("%w: %w", errCannotKeep, err)
	}
	path = filepath.Join(dir, "token")
	if _, err := os.Lstat(path); err != nil {
		// Of the ranks that race here, the first to link wins, on NFS too. There a
		// link can succeed and report an error, so only the file itself counts.
		err := publish(path, []byte(rand.Text()+"\n"), os.Link)
		if _, statErr := os.Lstat(path); statErr != nil {
			return "", "", fmt.Errorf("%w in %s: %w", errCannotKeep, dir, errors.Join(err, statErr))
		}
	}
	text, err := readPrivate(path)
	if err != nil {
		return "", "", err
	}
	secret = settings.Clean(string(text))
	if secret == "" {
		return "", "", fmt.Errorf("%s is empty: delete it, and weft makes a new one", path)
	}
	return secret, path, nil
}

func homeFolder() (string, error) {
	home, err := os.UserHomeDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(home, ".weft")
	return dir, makeFolder(dir)
}

// tempFolder lies where anybody could have made it first.
func tempFolder() (string, error) {
	dir := filepath.Join(os.TempDir(), fmt.Sprint("weft-", os.Geteuid()))
	if err := makeFolder(dir); err != nil {
		return "", err
	}
	info, err := os.Lstat(dir)
	if err == nil && (!info.IsDir() || info.Mode()&othersMay != 0 || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid()) {
		err = fmt.Errorf("%s is not this user's private folder: delete it", dir)
	}
	return dir, err
}

func makeFolder(dir string) error {
	if err := os.Mkdir(dir, 0o700); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// othersMay is the permissions of the group and of everybody.
const othersMay = 0o077

// publish makes a file of mode 0600 appear whole, through os.Link or os.Rename.
func publish(path string, data []byte, place func(from, to string) error) error {
	file, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".new")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	_, err = file.Write(data)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return place(file.Name(), path)
}

// readPrivate returns the text of a file that no other user can read or change.
func readPrivate(path string) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // a pipe would block
	if err != nil {
		return nil, err
	}
	defer file.Close()
	switch info, err := file.Stat(); {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular() || info.Size() > maxValue:
		return nil, fmt.Errorf("%s is not a plain file of at most 1 MiB: delete it", path)
	case info.Mode()&othersMay != 0:
		return nil, fmt.Errorf("%s is open to other users (mode %04o): delete it, or chmod 600 it if nobody has read it", path, info.Mode().Perm())
	}
	return io.ReadAll(human.Decode(file))
}
