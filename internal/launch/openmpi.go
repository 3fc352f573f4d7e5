package launch

import (
	"context"
	"encoding/hex"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/weftccl/weft/internal/host/secure"
)

// pmixBroadcast goes through Open MPI's own libpmix. Without that library, a
// job on one host can still meet in mpirun's private folder.
func pmixBroadcast(getenv func(string) string, rank int) broadcast {
	return func(value []byte) ([]byte, error) {
		share, err := loadPMIx(rank)
		if err == nil {
			return share(value)
		}
		dir := getenv("PMIX_SERVER_TMPDIR")
		if dir == "" || getenv("OMPI_COMM_WORLD_LOCAL_SIZE") != getenv("OMPI_COMM_WORLD_SIZE") {
			return nil, err
		}
		name := "weft-" + hex.EncodeToString([]byte(getenv("PMIX_NAMESPACE")))
		return fileBroadcast(filepath.Join(dir, name), rank, value)
	}
}

// fileBroadcast leaves its file for mpirun to remove with the folder.
func fileBroadcast(path string, rank int, value []byte) ([]byte, error) {
	if rank == 0 {
		return value, publish(path, value, os.Rename)
	}
	err := secure.Retry(context.Background(), poll, func() (done bool, err error) {
		value, err = readPrivate(path)
		return !errors.Is(err, fs.ErrNotExist), err
	})
	return value, err
}
