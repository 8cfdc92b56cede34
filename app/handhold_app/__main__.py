from handhold_app.cli import main

main()
